"""The worker that receives KV and generates tokens."""
