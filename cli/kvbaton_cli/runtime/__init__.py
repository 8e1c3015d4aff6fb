"""What every service's process needs: its ports, its log and the cluster token."""
