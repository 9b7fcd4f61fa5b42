// The suites that install tools of their own, and so are no part of `npm test`.
import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"
import { project } from "../vitest.config.js"

const { resolve, test } = project(3, "servers")

export default defineConfig({
  root: fileURLToPath(new URL("..", import.meta.url)),
  resolve,
  test: {
    ...test,
    name: "matrix",
    include: ["matrix/*/*.test.ts"],
    silent: "passed-only",
    reporters: ["default", "./test/support/NotRunReporter.ts"],
    testTimeout: 240_000,
    hookTimeout: 600_000
  }
})
