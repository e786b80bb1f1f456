"""The CI gates: `runs` and `audits` check one kind of file each, and `limits` applies both."""
