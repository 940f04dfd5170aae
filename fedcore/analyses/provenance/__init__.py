"""Who taught the model this? Predictions, concepts and mistakes, traced to the sites' updates."""
