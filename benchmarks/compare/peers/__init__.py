"""The other engines: their models, made with their own tools, and their bare rates."""
