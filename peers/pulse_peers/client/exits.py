"""How a trainer's process tells whatever started it what to do next."""

AS_SERVICE = "PULSE_SWARM_SERVICE"  # set in a service's environment
NEEDS_A_PERSON = 78  # a service's exit status after an error that another start would only repeat
START_AGAIN = 75  # of one of several trainers, which has given its memory back
