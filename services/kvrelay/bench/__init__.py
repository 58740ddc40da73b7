"""The load generator behind `kvrelay bench`. It is a client, and loads no model code."""
