// CommonJS, so that NODE_PATH can name the folder where the test tools are installed.
const js = require("@eslint/js");
const globals = require("globals");

const parsesMarkup = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

module.exports = [
  js.configs.recommended,
  {
    files: ["**/*.js"],
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...parsesMarkup.map((property) => ({ property, message: "Agent text must stay text: use dom.js." })),
      ],
    },
  },
];
