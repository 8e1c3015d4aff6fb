"""What every service's process needs: its log, and the cluster token."""
