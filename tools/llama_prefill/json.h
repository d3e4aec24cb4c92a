// The little JSON that the engine needs: the top-level fields of an object.
#pragma once

#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

class JsonFields {
 public:
  explicit JsonFields(const std::string& path) : path_(path) {
    std::ifstream file(path);
    if (!file) throw std::runtime_error(path + " cannot be read");
    std::string key, text;
    int depth = 0;
    bool quoted = false;
    for (char c; file.get(c);) {
      if (quoted && c == '\\') {
        text += static_cast<char>(file.get());
      } else if (c == '"') {
        quoted = !quoted;
      } else if (quoted) {
        text += c;
      } else if (depth == 1 && c == ':') {
        key = std::exchange(text, "");
      } else if (depth == 1 && (c == ',' || c == '}')) {
        fields_[key] = std::exchange(text, "");
      } else if (c > ' ') {
        if (depth) text += c;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
      }
    }
  }

  bool has(const std::string& key) const { return fields_.contains(key) && fields_.at(key) != "null"; }

  const std::string& text(const std::string& key) const {
    if (!has(key)) throw std::runtime_error(path_ + " has no " + key);
    return fields_.at(key);
  }

  double number(const std::string& key) const { return std::stod(text(key)); }
  double number(const std::string& key, double fallback) const { return has(key) ? number(key) : fallback; }
  bool flag(const std::string& key) const { return has(key) && text(key) == "true"; }

  std::vector<int> integers(const std::string& key) const {
    std::istringstream list(text(key));
    std::vector<int> values;
    char separator;
    for (int value; list >> separator >> value;) values.push_back(value);
    return values;
  }

 private:
  std::string path_;
  std::map<std::string, std::string> fields_;
};
