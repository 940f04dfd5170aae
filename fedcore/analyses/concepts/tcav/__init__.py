"""Testing with concept activation vectors (TCAV, Kim et al. 2018), fitted across the sites."""
