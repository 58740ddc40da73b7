"""The stages of `kvrelay embed`: reading texts, embedding them in batches, and writing vectors."""
