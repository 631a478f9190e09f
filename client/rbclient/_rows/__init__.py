"""Between users' trees and flat arrays."""
