// The default export is for programs that import the driver whole.
export * from "./named/mysql2.js"
export * as default from "./named/mysql2.js"
