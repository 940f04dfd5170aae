"""FedAvg, FedBuff and federated evaluation."""
