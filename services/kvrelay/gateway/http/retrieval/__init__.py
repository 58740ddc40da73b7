"""The APIs for retrieval: OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it."""
