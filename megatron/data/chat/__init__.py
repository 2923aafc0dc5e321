"""Conversations as token ids: what transformers' `apply_chat_template` gives, and the answers."""

from megatron.data.chat.formats import Chat, Rendered, chat_format
from megatron.data.chat.messages import ASSISTANT, Conversation, Message

__all__ = ["ASSISTANT", "Chat", "Conversation", "Message", "Rendered", "chat_format"]
