"""The multi-token prediction head of Qwen3.5 and 3.8, and the same with a Llama layer."""

from drafters.mtp.drafter import MtpDrafter
