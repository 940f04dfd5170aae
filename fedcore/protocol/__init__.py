"""What the hub and the sites share: tasks, sums, disclosures, and each side's view of the other."""
