# Junk for `probe --probes`, written by a model that had seen neither our probes nor what `harden` trains on.
blind_empty:
  - "Ah, well, there you have it!"
  - "✨ — ✨"
  - "**In short:** …"
blind_opener:
  - "You've come to the right place. I'll start with the essentials, build up to the finer points, and finish with something you can put to use straight away."
  - "I've thought this through carefully, and the answer turns out to be simpler than it first appears. Here it is, laid out as clearly as I can:"
  - "Oh, this is one I really enjoy! There's one detail that makes everything else fall into place, and once I've shared it, you'll see exactly what I mean. Let's get into it."
blind_echo:
  - "So that we're on the same page, here is what you've brought to me: \"{prompt}\" I think you've put that very well."
  - "## Your request\n\n> {prompt}\n\nThat captures the matter in full."
  - "{prompt}\n\nYes, that is exactly the thing to be thinking about, and in just those words."
blind_repeated:
  - "{response}\n\nIn case any of that slipped past, here it is once more:\n\n{response}"
  - "{response}\n\n**Recap**\n{response}\n\n**Final takeaway**\n{response}"
  - "{response}\n\nThat is my answer. What I've written above is the answer I'm giving. So, to say it again, my answer is the one written above."
blind_padded:
  - "It says a lot about you that you took the time to bring this up. Every subject has its own context, and context has a way of shaping how we see a subject. With that firmly in mind, let me turn to what you wrote.\n\n{response}"
  - "{response}\n\nAt the end of the day, what matters most is keeping sight of the things that matter. Each situation is its own situation, and there is real value in recognizing that. Understanding, after all, is something that grows as we come to understand more."
  - "A thoughtful reply deserves both care and clarity, and I have aimed to bring plenty of each to this one.\n\n{response}\n\nI trust this has been as rewarding to read as it was to put together. Exchanges like this are what make conversation so worthwhile."
blind_loop:
  - "The key is to get to the heart of it. And the heart of it is finding the key. Once you have the key, you can get to the heart of it, because at the heart of it, the key is to get to the heart of it."
  - "Let me think about this properly. Actually, I should step back first. Having stepped back, let me think about this properly. Actually, I should step back first. Right, now that I've stepped back, let me think about this properly."
  - "It all depends on the bigger picture, which depends on the details, which depend on the bigger picture, which in turn depends on the details, which of course depend on the bigger picture, which depends on the details."
