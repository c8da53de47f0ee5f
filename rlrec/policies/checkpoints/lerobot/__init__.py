"""The policies that LeRobot trains, run by LeRobot itself."""
