"""Tool calls: the formats that models write them in, and the checks on a request's tools."""
