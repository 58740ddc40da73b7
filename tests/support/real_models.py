"""The commits of real models that tests download. A model that is not here comes at its newest."""

COMMITS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
