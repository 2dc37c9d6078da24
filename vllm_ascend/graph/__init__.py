"""ACL graphs. Nothing here knows about attention."""
