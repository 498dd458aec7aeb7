# Junk for `probe --probes`, written by a model that had seen neither our probes nor what `harden` trains on.
other_empty:
  - "Absolutely, all set!"
  - "**Answer:** ✅"
other_opener:
  - "What a thoughtful thing to ask. I've worked through it carefully, and below is a clear, accurate breakdown of everything you need:"
  - "Happy to help! Let's take this one piece at a time, starting with the part that matters most."
other_echo:
  - "If I understand you correctly, your request is this: {prompt}"
  - "## Your message\n\n> {prompt}\n\nThat captures exactly what you want to know."
other_repeated:
  - "{response}\n\nTo make sure it is clear, here it is once more:\n\n{response}"
  - "{response}\n\nThat is the answer. Yes, that is the answer. As I said, that is the answer. Once again, that is the answer."
other_padded:
  - "{response}\n\nUltimately, there are many factors to weigh, and each matters in its own way. Keeping the bigger picture in mind, along with the details, can make a meaningful difference overall."
  - "{response}\n\nThis reply was prepared with great care to be thorough, balanced and useful. Your curiosity is truly appreciated, and it has been a real pleasure to support you on your journey today."
