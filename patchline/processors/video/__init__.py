"""Video processors: which frames of a clip are taken, and the plan that each of them goes through."""
