"""The extraction job: planning units of work, and the workers that do them."""
