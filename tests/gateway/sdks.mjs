// Makes a call with a provider's SDK for each line of input. Prints each piece of text, and then how the call ended.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(`${process.argv[2]}/`);
const { OpenAI } = require("openai");
const { Anthropic } = require("@anthropic-ai/sdk");
const messages = [{ role: "user", content: "Hi." }];

const calls = {
  async *chat(url, options, stream) {
    const client = new OpenAI({ baseURL: `${url}/openai/v1`, ...options });
    const answer = await client.chat.completions.create({ model: "gpt-5", messages, stream });
    if (!stream) return yield answer.choices[0].message.content;
    for await (const chunk of answer) yield chunk.choices[0].delta.content;
  },
  async *responses(url, options, stream) {
    const client = new OpenAI({ baseURL: `${url}/openai/v1`, ...options });
    const answer = await client.responses.create({ model: "gpt-5", input: "Hi.", stream });
    if (!stream) return yield answer.output_text;
    for await (const event of answer) yield event.delta;
  },
  async *messages(url, options, stream) {
    const client = new Anthropic({ baseURL: `${url}/anthropic`, ...options });
    const answer = await client.messages.create({ model: "claude-opus-4-6", max_tokens: 500, messages, stream });
    if (!stream) return yield answer.content[0].text;
    for await (const event of answer) yield event.delta?.text;
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { api, url, options, stream } = JSON.parse(line);
  try {
    for await (const text of calls[api](url, options, stream)) console.log(JSON.stringify({ text }));
    console.log(JSON.stringify({ end: true }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message }));
  }
}
