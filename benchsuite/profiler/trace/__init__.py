"""Pure functions of recorded events. They need neither torch nor the device that was traced."""
