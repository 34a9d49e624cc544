"""Protobuf modules generated from proto/ by hack/gen-proto."""
