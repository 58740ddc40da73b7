"""kvrelay against llama.cpp's server, end to end: `python -m benchmarks.compare --help`.

The method that all rows share:

- Both servers are pinned to the same cores, as many as the row has threads. kvrelay's gateway
  shares them with its workers. The load generator is not pinned.
- Both get the same requests from the same client, over their OpenAI APIs. Text prompts are words
  of one token each. Decoding is greedy, with a bias that makes every token one whole word, so that
  each streamed chunk is one token.
- Every request is new. A cache hit, a failed request or a wrong token count stops the row.
- llama-server runs at the best settings that a short trial finds for that row. The results hold
  every setting tried, and its score.
- Runs come in pairs, and the sides take turns to go first. Each run waits until every server is
  idle. A row's figure is the median of its pairs' ratios.

Each module in `rows` states the rest of its own method.
"""
