export * as TestDriver from "../TestDriver.js"
