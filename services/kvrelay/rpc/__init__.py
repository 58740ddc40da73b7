"""What every gRPC service shares: start-up, channels, status codes and the KV codec."""
