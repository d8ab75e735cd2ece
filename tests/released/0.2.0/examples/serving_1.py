import openai

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
reply = client.chat.completions.create(
    model="SmolLM2-360M-Instruct", messages=[{"role": "user", "content": "Why is the sky blue?"}]
)
print(reply.choices[0].message.content)
