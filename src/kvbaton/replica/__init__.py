"""What every replica offers its operator: metrics, and a way to order a drain or a stop."""
