"""The paged KV cache: storage, allocation, prefix index and attention."""
