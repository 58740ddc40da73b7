"""The runners: one conversation at a time, in the caller's process."""
