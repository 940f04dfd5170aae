"""Attribution: saliency maps of the model in each round, and how faithful they are to it."""
