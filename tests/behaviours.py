"""The allocator's behaviour in each release of torch."""

from gputwin._pytorch.compat.releases import PROFILES

BEHAVIOURS = {str(profile): profile.allocator for profile in PROFILES}
