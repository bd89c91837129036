"""The framework builds that Python environments hold."""
