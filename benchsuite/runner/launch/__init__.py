"""The controller's side: starts workers, sends them requests, and makes a result from their replies."""
