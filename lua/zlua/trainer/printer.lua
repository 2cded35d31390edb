-- Showing what a model writes. It may make any bytes, and a terminal would obey some of them.
local native = require "zlua.native"

local printer = {}

---With "?" for each control character, and for whatever is not UTF-8.
---@param text string
---@return string
function printer.printable(text)
  text = text:gsub("[\128-\255][\128-\191]*", function(character)
    local is_control = character:find("^\194[\128-\159]")
    if is_control or not native.json_encode(character) then return "?" end
  end)
  return (text:gsub("[^\t\n -~\128-\255]", "?"))
end

local unfinished =
  { "[\192-\255]$", "[\224-\255][\128-\191]$", "[\240-\255][\128-\191][\128-\191]$" }

---A function that streams bytes to rank 0's standard output, each character once it is whole.
---Called with nothing, it ends the line.
---@return fun(bytes: string?)
function printer.new()
  local held = ""
  return function(bytes)
    local text, cut = held .. (bytes or "\n"), nil
    for _, pattern in ipairs(unfinished) do
      cut = cut or text:find(pattern)
    end
    held = cut and text:sub(cut) or ""
    if native.process_group():rank() ~= 0 then return end
    io.stdout:write(printer.printable(text:sub(1, #text - #held)))
    io.stdout:flush()
  end
end

return printer
