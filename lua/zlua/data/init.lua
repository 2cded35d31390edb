return {
  Loader = require "zlua.data.loader",
  Tokenizer = require("zlua.data.tokenizer").Tokenizer,
  chat = require("zlua.data.chat").encode,
  render = require("zlua.data.chat").render,
}
