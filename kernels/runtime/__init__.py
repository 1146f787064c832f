"""Which backend takes a call, and keeping the ranks in step."""
