"""The workers that a gateway knows: discovery, health and routing."""
