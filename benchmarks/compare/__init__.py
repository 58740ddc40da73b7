"""kvrelay against other engines and its own targets: `python -m benchmarks.compare --help`.

The method that all rows share:

- Every side is pinned to the same cores, as many as the row has threads. kvrelay's gateway shares
  them with its workers. The load generator is not pinned.
- Servers get the same requests from the same client, over their OpenAI APIs. Text prompts are words
  of one token each. Decoding is greedy, with a bias that makes every token one whole word, so that
  each streamed chunk is one token. Speculation is off, unless a row says otherwise.
  Mixtures of experts get real text and no bias, since their speed depends on the tokens.
- Every request is new. A cache hit, a failed request or a wrong token count stops the row.
- A peer runs at the best settings that a short trial finds. The results hold every setting tried,
  and its score.
- The sides take turns in each round, and every other round in the opposite order. Each turn waits
  until every server is idle. A row's figure is the median of its rounds' ratios.

Each module in `rows` states the rest of its own method.
"""
