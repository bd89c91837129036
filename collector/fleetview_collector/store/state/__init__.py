"""Everything stored but readings: hosts, events, incidents and operators' actions."""
