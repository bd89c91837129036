"""Sends incidents to chat, pagers, webhooks and Alertmanager."""
