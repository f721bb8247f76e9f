"""`Campaign`: a referee for one idea after another, against a baseline that its winners replace."""
