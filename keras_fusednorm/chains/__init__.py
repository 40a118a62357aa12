"""`accelerate`. Rules turn layers into steps, steps into a plan, and one executor runs the plan."""
