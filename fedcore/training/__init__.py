"""FedAvg and federated evaluation."""
