"""`rowmill ask`: many questions over the same documents."""
