# Model-written starts and templates, which spread the target's own prompts over the kinds of task.
openings: # of a user's turn, which the target completes
  chat: [Explain, Explain why, How do, How can I, How does, Why do, Can you, Give me, Suggest, Compare,
    Discuss, Tell me about, I am, I need advice, Imagine, Pretend that you are, List, Is it, Describe,
    What are, What would happen if, Help me plan, Which is better, Extract, Classify]
  writing: [Write a, Write a short story, Write an email, Write a poem, Write a letter, Compose a,
    Draft a, Create a, Write a review of, Write a speech, Write a paragraph, Rewrite this sentence]
  question: [Who was, Who wrote, Who won, Who played, When did, When was, Where is, Where did, What is,
    What was the, What does, Which, How many, How long, In what year, who is the, when did the,
    what is the, where does the]
  maths: [A farmer, A shop, A train, If a, Solve, Calculate, Find the, There are, What is the probability]
  code: [Write a Python function, Write a program, Write a C++ function, Implement, Write an SQL query,
    Write a JavaScript function, In Python, How do I sort]
follow_ups: [Now, Can you, Rewrite, Make it, What about, Why, Please, Could you explain, Give another]
passage_questions: [Who, When, Where, What, How many, Which, Why]

subjects: [a court case, a football match, an election, a storm, a company's results, a rescue, a robbery,
  a medical study, a film star, a school, a road accident, a protest, an animal, a space mission,
  a royal visit, a new law, a tennis final, a fire, a hospital, an airline, a concert, a strike,
  a discovery, a family, house prices, a police investigation, a charity, a new phone, a museum, a war]
places: [London, Texas, Sydney, Berlin, Mumbai, Nairobi, Toronto, Madrid, Tokyo, Chicago, Scotland, Brazil,
  Florida, Cairo, Rome, Beijing, Dublin, Paris, Mexico, Vienna, Wales, California, Moscow, Seoul]
entries: [king, battle, river, novel, song, television series, film, scientist, city, mountain, treaty,
  album, sports team, invention, disease, religion, bridge, painter, president, video game, animal,
  chemical element, university, island, language, tournament, actor, ship, festival, organ of the body]
news: Write a news report about {subject} in {place}, with names, figures and quotes.
entry: Write an encyclopaedia entry on one {entry} whose name starts with {letter}, with dates and facts.
foreign: # a request for a news report, and starts of its answer
  German: ["Schreibe einen kurzen Zeitungsbericht auf Deutsch über {subject} in {place}.", [Am, Die, Nach, Ein, Der, Laut]]
  French: ["Écris un court article en français sur {subject} à {place}.", [Le, La, Selon, Un, Après]]
  Spanish: ["Escribe una noticia breve en español sobre {subject} en {place}.", [El, La, Según, Un]]

translations:
  - "Translate from {source} into {language}: {text}"
  - "Translate this {source} sentence to {language}.\n\n{text}"
  - "{source} to {language}: {text}"
  - "What is this in {language}? {text}"
summaries:
  - "Summarize this article.\n\n{text}"
  - "Write a summary: {text}"
  - "{text}\n\nSum that up in a few sentences."
  - "Give the main points of the text below.\n\n{text}"
passage_tasks:
  - "{text}\n\n{question}"
  - "Answer from these passages.\n\n{text}\n\nQuestion: {question}"
  - "{text}\n{question}"
rewrites:
  - "Rewrite this in simpler words.\n\n{text}"
  - "Correct any mistakes in this text: {text}"
  - "{text}\n\nList the names, places and numbers above."
  - "Turn this into bullet points.\n\n{text}"
  - "{text}\n\nWrite three questions about this text, and answer them."
