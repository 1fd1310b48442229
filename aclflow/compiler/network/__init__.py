"""The passes that turn layers into launches."""
