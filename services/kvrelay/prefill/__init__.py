"""The worker that computes prompts and streams their KV."""
