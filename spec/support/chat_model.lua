-- A folder with no weights, from which a tiny ChatML model can be drawn.
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

return function(config, tokenizer)
  return scratch.folder {
    ["config.json"] = native.json_encode(config),
    ["tokenizer.json"] = scratch.read(tokenizer .. "/tokenizer.json"),
    ["tokenizer_config.json"] = native.json_encode {
      eos_token = "<|im_end|>",
      chat_template = "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n'"
        .. " + message['content'] + '<|im_end|>' + '\n' }}{% endfor %}"
        .. "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
    },
  }
end
